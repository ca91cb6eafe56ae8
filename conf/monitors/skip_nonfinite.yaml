# @package monitors.skip_nonfinite
# Skips a step whose gradients hold a NaN or an infinity.
defaults: [/monitorkit/base]
source: grad
stats: [absmax]
when:
  stat: absmax  # with no threshold, only a non-finite value crosses
  after: 0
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
