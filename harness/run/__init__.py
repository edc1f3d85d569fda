"""One check from options to result: the code path that the command and the plugin share."""
