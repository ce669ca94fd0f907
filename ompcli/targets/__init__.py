"""What gets attacked: a frozen path, several at once, or their ensemble."""
