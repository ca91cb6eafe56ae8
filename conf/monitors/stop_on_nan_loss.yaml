# @package monitors.stop_on_nan_loss
# Ends the run cleanly when the loss is not finite.
defaults: [/monitorkit/base]
source: run
stats: [loss]
when:
  stat: loss  # with no threshold, only a non-finite value crosses
  after: 0
  patience: 1
then: [stop]
every: 1
log_every: ${monitorkit.every}
start: 0
stop: null
