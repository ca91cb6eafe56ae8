# @package monitors.loss
# The training loss, where the step returns one.
defaults: [/monitorkit/base]
source: run
stats: [loss]
optional: true
every: ${monitorkit.every}
log_every: null
start: 0
stop: null
