# @package monitors.loss_spikes
# Warns when the loss is 6 standard deviations above its average of the last 100 steps.
defaults: [/monitorkit/base]
source: run
stats: [loss, loss_zscore]
window: 100
when:
  stat: loss_zscore
  above: 6
  after: 0
  max_consecutive: 10
  clears_after: 5
then: [warn]
every: 1
log_every: ${monitorkit.every}
start: 0
stop: null
