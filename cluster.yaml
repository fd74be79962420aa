# A Ray cluster on AWS for detlab: a small, always-on head node, and autoscaled GPU workers.
# docs/cluster.md has the steps. Run `ray up cluster.yaml` in this directory, after examples/aws-stack.yaml is deployed.
cluster_name: detlab
max_workers: 8
idle_timeout_minutes: 10
auth_mode: token  # `ray up` copies your ~/.ray/auth_token to the head, and the head copies it to each worker

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone, or every all-reduce would be billed as cross-zone traffic
  cache_stopped_nodes: true  # `ray down` stops the head, whose disk keeps MLflow's database for the next `ray up`
  # Ray's security group allows only SSH from outside. Do not open port 8265 or 5000: detlab tunnels through SSH.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # runs each job's driver and MLflow, and never trains
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: detlab-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {}  # Ray infers them from the instance type
    node_config:
      InstanceType: g6e.2xlarge  # one L40S; g6e.48xlarge and p5.48xlarge have eight GPUs
      ImageId: *image
      IamInstanceProfile: {Name: detlab-worker}
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}  # remove this line for on-demand workers

# Nodes install these. Each job uploads its own code, so only a dependency change needs another `ray up`.
file_mounts:
  ~/detlab/constraints.txt: constraints.txt
  ~/detlab/pyproject.toml: pyproject.toml
  ~/detlab/README.md: README.md
  ~/detlab/detectors: detectors
  ~/detlab/pipelines: pipelines
  ~/detlab/platform: platform
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv
  # The image's Python is too old, so uv downloads a newer one.
  - >-
    /usr/bin/python3 -m venv ~/uv && ~/uv/bin/pip install uv &&
    ~/uv/bin/uv venv --python 3.14 --seed --allow-existing ~/venv
  - ~/venv/bin/pip install --constraint ~/detlab/constraints.txt "$HOME/detlab[aws]"
  # Ray's processes, and so every job, inherit these variables. The stack creates the bucket.
  - |
    account=$(~/venv/bin/python -c "import boto3; print(boto3.client('sts').get_caller_identity()['Account'])") &&
    cat > ~/detlab.env <<END
    export PATH=$HOME/venv/bin:\$PATH
    export NODE_IP=\$(hostname -I | cut -d' ' -f1)
    export DETLAB_STORAGE=s3://detlab-$account/detlab
    export RAY_idle_worker_killing_time_threshold_ms=3600000  # otherwise each trial waits for a new reader process
    export RAY_enable_worker_prestart=0 RAY_prestart_worker_first_driver=0  # prestarted workers lack the job's code
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
    export RAY_GRAFANA_HOST=DISABLED RAY_PROMETHEUS_HOST=disabled
    export MLFLOW_DISABLE_TELEMETRY=true DO_NOT_TRACK=true MLFLOW_MODEL_CATALOG_URI= HF_HUB_DISABLE_TELEMETRY=1
    END
  - grep -q detlab.env ~/.bashrc || echo 'source ~/detlab.env' >> ~/.bashrc

head_setup_commands:
  - echo 'export MLFLOW_TRACKING_URI=http://$NODE_IP:5000' >> ~/detlab.env

head_start_ray_commands:
  - ray stop
  # The lock prevents a second `ray up` from starting a second server.
  - >-
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false nohup setsid --fork flock --nonblock ~/mlflow.lock
    mlflow server --host 0.0.0.0 --port 5000 --workers 1 --backend-store-uri sqlite:///$HOME/mlflow.db
    --artifacts-destination $DETLAB_STORAGE/mlflow >> ~/mlflow.log 2>&1
  - >-
    ulimit -n 65536;
    ray start --head --port=6379 --node-ip-address=$NODE_IP --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
  - timeout 300 sh -c 'until curl --silent --fail $MLFLOW_TRACKING_URI/health; do sleep 1; done'
  # The run directories are the source of truth. This syncs them to MLflow, which is empty on a new head.
  - detlab runs > /dev/null

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$NODE_IP
