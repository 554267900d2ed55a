"""For an operator, before a job and after it: what works here, what failures cost, and what happened."""
