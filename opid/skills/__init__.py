"""Sources of skills: the text that a teacher sees and the policy does not."""
