# @package monitors.adam_rms
# adam_rms, but an optimizer that is not Adam is no cause for a warning.
defaults:
  - /monitors@_here_: adam_rms
optional: true
