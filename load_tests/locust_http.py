"""locust -f load_tests/locust_http.py --headless --users 16 --run-time 1m"""

from pictures import PictureUser


class HttpPictures(PictureUser):
    host = "http://127.0.0.1:8000"
