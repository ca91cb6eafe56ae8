# @package monitors.clip_spikes
# Clips the gradient norm to 3 standard deviations above its average of the last 100 steps.
defaults: [/monitorkit/base]
source: grad
stats: [l2, l2_zscore]
window: 100
when:
  stat: l2_zscore
  above: 3
  after: 25
  max_consecutive: 10
then: [clip]
hook: on_before_optimizer_step
layers: null
exclude: null
group_by: [total]
every: 1
log_every: ${monitorkit.every}
start: 0
stop: null
