# @package monitors.epoch_time
# Seconds per epoch, without validation.
defaults: [/monitorkit/base]
source: run
stats: [epoch_secs]
hook: on_train_epoch_end
every: 1
start: 0
stop: null
