CREATE TABLE trips AS
SELECT id,
       CAST(260000 + (noise & 16383) AS INT) AS lon,
       CAST(5030000 + ((noise >> 14) & 16383) AS INT) AS lat,
       CAST(250 + ((noise >> 28) & 8191) AS INT) AS fare_cents,
       CAST(1 + ((noise >> 41) & 1023) % 6 AS TINYINT) AS passengers
FROM (SELECT id, (mixed ^ (mixed >> 29)) * 4354685564936845355 >> 8 AS noise
      FROM (SELECT value AS id, value * 7046029254386353131 AS mixed FROM range(20000000)));

SELECT * FROM bwd_decompose('trips', 'lon=12, lat=12');

SELECT count(*) FROM trips WHERE lon BETWEEN 268288 /* vary */ AND 270228;
SELECT id, fare_cents FROM trips WHERE lon BETWEEN 268288 /* vary */ AND 268388 AND lat > 5046000;
SELECT passengers, avg(fare_cents) FROM trips WHERE lat < 5031000 /* vary */ GROUP BY 1;
SELECT id, fare_cents FROM trips WHERE lon < 270000 /* vary */ ORDER BY fare_cents DESC, id LIMIT 10;
