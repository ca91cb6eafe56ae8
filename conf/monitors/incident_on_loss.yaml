# @package monitors.incident_on_loss
# Writes an incident when the loss is not finite, or 10 standard deviations above its average.
defaults: [/monitorkit/base]
source: run
stats: [loss, loss_zscore]
when:
  stat: loss_zscore
  above: 10
  after: 0
  clears_after: 5
then: [incident]
to: file
every: 1
log_every: ${monitorkit.every}
