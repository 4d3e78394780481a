"""Which pods a Deployment, Job, JobSet or LeaderWorkerSet stands for."""
