# @package monitors.skip_spikes
# skip_spikes, but it lets through what is within 3 times the largest gradients that it has accepted.
defaults:
  - /monitors@_here_: skip_spikes
when:
  above_peak: 3
