"""Workers on Ray: training on Ray Train, tokenising and prediction on Ray Data."""
