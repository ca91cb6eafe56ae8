# @package monitors.skip_spikes
# Skips a step whose largest gradient is above 5 times its average of the last 100 steps.
defaults: [/monitorkit/base]
source: grad
stats: [absmax, absmax_ratio]
window: 100
when:
  stat: absmax_ratio
  above: 5
  after: 2000
  max_consecutive: 10
then: [skip_step, warn]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [total]
every: 1
log_every: ${monitorkit.every}
start: 0
stop: null
