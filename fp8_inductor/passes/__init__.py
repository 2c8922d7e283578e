"""The graph passes: match, bound, plan, rewrite and fuse."""
