"""Tools that run the backend's passes to answer a question, in place of compiling."""
