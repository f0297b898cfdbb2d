"""locust -f load_tests/locust_grpc.py --headless --users 16 --run-time 1m"""

from grpc.experimental.gevent import init_gevent
from pictures import PictureUser

init_gevent()  # else one user's call would block all the others


class GrpcPictures(PictureUser):
    host = "grpc://127.0.0.1:8001"
