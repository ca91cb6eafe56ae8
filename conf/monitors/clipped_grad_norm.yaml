# @package monitors.clipped_grad_norm
# The norm of the gradients after clipping.
defaults: [/monitorkit/base]
source: grad
stats: [l2]
hook: on_train_batch_end
layers: null
exclude: null
group_by: [total]
every: ${monitorkit.every}
start: 0
stop: null
