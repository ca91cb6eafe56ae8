# @package monitors.record_run
# For the flight recorder: the loss, the learning rate and the loss scale.
defaults: [/monitorkit/base]
source: run
stats: [loss, lr, loss_scale]
to: ring
every: 1
