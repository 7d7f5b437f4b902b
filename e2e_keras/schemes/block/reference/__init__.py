"""The trainers that `ddpg` is compared with. They send fresh blocks at every step."""
