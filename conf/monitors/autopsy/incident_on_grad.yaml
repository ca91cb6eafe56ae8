# @package monitors.incident_on_grad
# incident_on_grad, with a replay of the step.
defaults:
  - /monitors@_here_: incident_on_grad
then: [autopsy]
