# @package monitors.incident_on_loss
# incident_on_loss, with a replay of the step.
defaults:
  - /monitors@_here_: incident_on_loss
then: [autopsy]
