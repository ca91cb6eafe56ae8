# @package monitors.amp
# The GradScaler's loss scale, and how many steps it has skipped.
defaults: [/monitorkit/base]
source: run
stats: [loss_scale, skipped_steps]
hook: on_train_batch_end
every: ${monitorkit.every}
start: 0
stop: null
