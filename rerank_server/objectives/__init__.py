"""What a result list is good for besides relevance, and the loop that fills its positions."""
