AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket that detlab's cluster.yaml uses, and the IAM roles of its head and worker nodes.

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain  # it stores the runs
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Sub detlab-${AWS::AccountId}
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Status: Enabled  # a lost worker leaves a partial checkpoint upload, which is unlisted but billed
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}

  UseBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: !GetAtt Bucket.Arn
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: !Sub ${Bucket.Arn}/*

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances, ec2:CreateTags]
                Resource: "*"
              - Effect: Allow
                Action: [ec2:StartInstances, ec2:StopInstances, ec2:TerminateInstances]
                Resource: "*"
                Condition: {"Null": {"aws:ResourceTag/ray-cluster-name": "false"}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: !GetAtt WorkerRole.Arn
              - Effect: Allow  # an account's first spot instance creates this role
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
              - Effect: Allow  # cluster.yaml resolves its AMI through an SSM parameter
                Action: ssm:GetParameters
                Resource: !Sub arn:${AWS::Partition}:ssm:*::parameter/aws/service/*

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: detlab-head, Roles: [!Ref HeadRole]}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: detlab-worker, Roles: [!Ref WorkerRole]}

Outputs:
  Storage:
    Description: The value for --storage
    Value: !Sub s3://${Bucket}/detlab
