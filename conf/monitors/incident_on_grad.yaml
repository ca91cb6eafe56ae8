# @package monitors.incident_on_grad
# Writes an incident when the largest gradient is not finite, or 20 times its average.
defaults: [/monitorkit/base]
source: grad
stats: [absmax, absmax_ratio]
when:
  stat: absmax_ratio
  above: 20
  after: 0
  clears_after: 5
then: [incident]
to: file
every: 1
log_every: ${monitorkit.every}
