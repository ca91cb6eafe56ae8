# @package monitors.random_eval
# Finds dropout that stays on in eval mode.
defaults: [/monitorkit/base]
source: check
stats: [random_eval]
when:
  above: 0
  hint: Pass training=self.training, or use an nn.Dropout that is made in __init__.
then: [report]
every: 1
start: 2
stop: 3
