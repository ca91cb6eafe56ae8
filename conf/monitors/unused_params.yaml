# @package monitors.unused_params
# Names the trainable parameters that got no gradient, once and then on change.
defaults: [/monitorkit/base]
source: param
stats: [unused]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [tensor]
to: table
on_change: true
every: ${monitorkit.every}
start: 0
stop: null
