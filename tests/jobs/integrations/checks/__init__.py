"""Checks that run inside a job; see tests/jobs/integrations/job.py."""
