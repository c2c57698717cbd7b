"""Pictures of a model at work: matplotlib figures, and a page that follows one sentence."""
