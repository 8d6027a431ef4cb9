# Multiplies the learning rate by schedule.gamma at each of schedule.milestones.
