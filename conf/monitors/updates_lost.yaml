# @package monitors.updates_lost
# Finds updates that round away in half-precision weights.
defaults: [/monitorkit/base]
source: check
stats: [updates_lost]
when:
  above: 0.5
  hint: Keep the weights in float32 and use mixed precision, or an optimizer with Kahan summation.
then: [report]
every: 1
start: 0
stop: 30
