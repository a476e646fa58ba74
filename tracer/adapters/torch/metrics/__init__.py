"""What a run records about training as a whole: rates, gradient norms, updates, spikes, FLOPs and memory."""
