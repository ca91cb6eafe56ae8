# @package monitors.diverged_gradients
# Finds a gradient norm that stays over 1,000 times its start, and over 10,000.
defaults: [/monitorkit/base]
source: grad
stats: [l2]
when:
  drift: 1e4
  growth: 1000
  below: -.inf
  patience: 3
  clears_after: 3
  kind: diverging
  hint: It has grown far beyond its start. Lower the learning rate, or add a warm-up or gradient clipping.
then: [report]
to: file
every: ${monitorkit.every}
start: 0
stop: null
