"""Reads, writes and cuts flatbuffers. Nothing here runs one."""
