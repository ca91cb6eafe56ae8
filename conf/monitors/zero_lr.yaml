# @package monitors.zero_lr
# Finds a learning rate that is stuck at zero.
defaults: [/monitorkit/base]
source: run
stats: [max_lr]
when:
  below: 1e-9
  patience: 25
  clears_after: 1
  hint: Step a warm-up after every optimizer step, not every epoch.
then: [report]
to: file
from_launch: true
every: 1
start: 0
stop: 50
