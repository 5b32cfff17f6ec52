"""Where an order runs: in Ray, or in local workers."""
