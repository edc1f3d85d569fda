"""The stage `response`: what a server's client receives. It follows a check of a model that generates."""
