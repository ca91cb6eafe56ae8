# @package monitors.input_scale
# Finds inputs that are far too large or too small.
defaults: [/monitorkit/base]
source: check
stats: [input_range]
when:
  above: 200
  below: 0.02
  hint: Scale the inputs to about 1, and only once.
then: [report]
every: 1
start: 2
stop: 3
