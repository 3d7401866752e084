"""Tool calls as models really write them: found in a reply, and fitted to their tools."""
