"""Attention masks: proves from Dynamo's graph that one is causal or all true, and then drops it."""
