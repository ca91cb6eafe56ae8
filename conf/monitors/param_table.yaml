# @package monitors.param_table
# A table of each parameter's shape and dtype, beside those of its gradient.
defaults: [/monitorkit/base]
source: param
stats: [shape, dtype, grad.shape, grad.dtype]
hook: on_train_start
layers: null
exclude: null
group_by: [tensor]
to: table
every: null  # 10 at a hook within the step, 1 at an epoch's
start: 0
stop: null
