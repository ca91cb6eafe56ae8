# @package monitors.learning_rate
# The learning rate of each parameter group.
defaults: [/monitorkit/base]
source: run
stats: [lr]
group_by: [param_group]
optional: true
every: ${monitorkit.every}
log_every: null
start: 0
stop: null
