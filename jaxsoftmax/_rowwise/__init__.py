"""What the operators that reduce rows of logits have in common."""
