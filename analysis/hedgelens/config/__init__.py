"""Settings, study files and projects."""
