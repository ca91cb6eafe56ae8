# @package monitors.diverging_gradients
# Finds a gradient norm that has risen far above its start, and stays there.
defaults: [/monitorkit/base]
source: grad
stats: [l2]
when:
  drift: 100
  growth: 100
  patience: 2
  clears_after: 3
  kind: diverging
  hint: It has grown far beyond its start. Lower the learning rate, or add a warm-up.
then: [report]
to: file
every: 10
start: 0
stop: null
