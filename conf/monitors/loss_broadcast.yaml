# @package monitors.loss_broadcast
# Finds a prediction and a target whose shapes broadcast.
defaults: [/monitorkit/base]
source: check
stats: [loss_broadcast]
when:
  above: 0
  hint: Give them the same shape, as with squeeze(-1).
then: [report]
every: 1
start: 2
stop: 3
