"""What a translation must keep of its source, whatever the model does."""
