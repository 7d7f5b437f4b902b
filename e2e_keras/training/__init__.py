"""What the training of every scheme shares: DDPG, the round loop, and the blocks that are sent."""
