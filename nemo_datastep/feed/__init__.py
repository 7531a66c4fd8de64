"""The feed: loaders read in order, in stages and in steps, with an exact position."""
