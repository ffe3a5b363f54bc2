"""deploykit"""
