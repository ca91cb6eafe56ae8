# @package monitors.diverging_early
# Finds a gradient norm that has risen far above its start within the first 60 steps.
defaults: [/monitorkit/base]
source: grad
stats: [l2]
when:
  drift: 100
  growth: 100
  patience: 3
  clears_after: 10
  kind: diverging
  hint: It has grown far beyond its start. Lower the learning rate, or add a warm-up.
then: [report]
to: file
from_launch: true
every: 1
start: 0
stop: 60
